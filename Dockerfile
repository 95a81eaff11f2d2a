# The required versions are in setup.cfg.
# hadolint global ignore=DL3013
FROM python:3.15-slim

# CPU wheels by default. For CUDA, pass for example --build-arg TORCH_INDEX_URL=https://download.pytorch.org/whl/cu132
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX_URL}" torch torchvision

WORKDIR /opt/pai-torch
COPY pyproject.toml setup.cfg README.md LICENSE ./
COPY pai_torch pai_torch
RUN pip install --no-cache-dir ".[demo]" && useradd --create-home --uid 1000 pai

USER 1000
ENV HOME=/home/pai
WORKDIR /home/pai
RUN python -c "from pai_torch.diffusion import load_prior; load_prior(device='cpu')"

ENTRYPOINT ["pai-torch"]
CMD ["demo"]
