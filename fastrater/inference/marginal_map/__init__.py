"""The method "em": the mode of the marginal posterior, with the abilities integrated out and the prior SDs estimated.

The optimizer is preconditioned L-BFGS, not the EM algorithm. Throughout this package, a `parameter_vector` holds the
unconstrained structural (non-ability) parameters, followed by each term's log prior SD.
"""
