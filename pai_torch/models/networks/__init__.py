"""Neural networks with a posterior over their weights: ensembles, MC dropout, Bayes by backprop, MCMC and Laplace."""
