"""Link functions: from the step logits z_k = slope * (location - threshold_k) to log-likelihoods and derivatives.

Steps are numbered from 0, and step k separates category k from category k + 1. For a rating X:

    adjacent      log(P(X = k + 1) / P(X = k)) = z_k       Andrich 1978; Masters 1982
    cumulative    logit P(X > k) = z_k                     Samejima 1969
    success       logit P(X > k | X >= k) = z_k            Linacre 2010
    failure       logit P(X = k + 1 | X <= k + 1) = z_k    Linacre 2010

Every function handles one tile of ratings, one per lane. Categories are float32 vectors, so a loop over steps keeps
`k`, a float32 vector counter, for comparisons with them.
"""
