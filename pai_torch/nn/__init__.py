"""Networks whose members run as one batch, and the loop that trains them."""
