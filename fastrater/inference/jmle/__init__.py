"""The method "jmle": joint maximum likelihood estimation for the Rasch family, as in Facets and Winsteps."""
