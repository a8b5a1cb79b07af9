"""Published results: the tables of Uto and Ueno (2018), Heliyon 4, e00622, and Linacre's RMSEs."""

SETTINGS = {  # person count, rater count, item count
    "a": (100, 10, 5),
    "b": (100, 5, 10),
    "c": (100, 5, 5),
    "d": (50, 5, 5),
    "e": (30, 30, 5),
}
REPLICATION_COUNT = 10

# Parameter counts for I items, J persons, R raters and K categories: the formula, and a function of (I, J, R, K).
TABLE_1 = {
    "mfrm": ("I + K + R + J - 2", lambda i, j, r, k: i + k + r + j - 2),
    "patz1999": ("I(K + R - 1) + J", lambda i, j, r, k: i * (k + r - 1) + j),
    "ueno2008": ("2I + R(K - 1) - 1 + J", lambda i, j, r, k: 2 * i + r * (k - 1) - 1 + j),
    "uto2016": ("IK + 2(R - 1) + J", lambda i, j, r, k: i * k + 2 * (r - 1) + j),
    "hrm": ("I(K - 1 + J) + 2R + J", lambda i, j, r, k: i * (k - 1 + j) + 2 * r + j),
}
# Estimation error of the rater and item parameters, by setting.
TABLE_2 = {
    "mfrm": (0.054, 0.070, 0.069, 0.096, 0.103),
    "patz1999": (0.106, 0.118, 0.107, 0.161, 0.178),
    "ueno2008": (0.108, 0.073, 0.119, 0.161, 0.189),
    "uto2016": (0.088, 0.078, 0.105, 0.130, 0.127),
    "hrm": (0.252, 0.335, 0.477, 0.349, 0.223),
}
# Estimation error of the abilities, by setting.
TABLE_3 = {
    "mfrm": (0.148, 0.158, 0.205, 0.226, 0.137),
    "patz1999": (0.152, 0.153, 0.182, 0.190, 0.175),
    "ueno2008": (0.166, 0.150, 0.211, 0.214, 0.151),
    "uto2016": (0.159, 0.155, 0.177, 0.193, 0.145),
    "hrm": (0.371, 0.302, 0.379, 0.385, 0.403),
}
# By bias rule, then by model in the order above: the mean ranks by AIC, WAIC, BIC and log marginal likelihood,
# and the RMSE of the abilities.
TABLE_5 = {
    "A": [(4.5, 4.2, 3.9, 4.9, 0.478), (2.1, 2.1, 2.1, 2.1, 0.404), (2.89, 2.89, 2.89, 2.89, 0.394),
          (1.0, 1.0, 1.0, 1.0, 0.295), (4.3, 4.6, 4.9, 3.9, 0.478)],
    "B": [(4.8, 4.7, 3.9, 4.9, 0.548), (1.0, 1.0, 1.0, 1.0, 0.353), (3.0, 3.0, 3.0, 3.0, 0.392),
          (2.0, 2.0, 2.0, 2.0, 0.373), (4.0, 4.1, 4.9, 3.9, 0.635)],
    "C": [(4.0, 4.0, 4.0, 4.3, 0.318), (2.6, 2.6, 2.6, 2.6, 0.258), (1.0, 1.0, 1.0, 1.0, 0.236),
          (2.4, 2.4, 2.4, 2.4, 0.255), (5.0, 5.0, 5.0, 4.7, 0.385)],
    "D": [(4.0, 4.0, 4.0, 4.4, 0.318), (1.5, 1.5, 1.6, 1.5, 0.259), (3.0, 3.0, 3.0, 3.0, 0.286),
          (1.5, 1.5, 1.4, 1.5, 0.252), (5.0, 5.0, 5.0, 4.6, 0.408)],
    "E": [(4.4, 4.6, 4.0, 4.9, 0.419), (1.0, 1.0, 1.0, 1.0, 0.285), (2.89, 2.89, 2.89, 2.89, 0.343),
          (2.1, 2.1, 2.1, 2.1, 0.350), (4.4, 4.2, 4.8, 3.9, 0.711)],
    "F": [(4.9, 4.9, 4.8, 4.9, 0.735), (1.0, 1.0, 1.0, 1.0, 0.671), (3.0, 3.0, 3.0, 3.0, 0.708),
          (2.0, 2.0, 2.0, 2.0, 0.691), (3.9, 3.9, 4.0, 3.9, 0.876)],
}  # fmt: skip

# RMSE on the Netflix Prize's Quiz set. "mean" predicts the mean training score.
LINACRE_RMSE = {"mean": 1.1287, "andrich": 0.9823, "pcm": 0.9867, "person-style": 0.9907, "rasch-svd": 0.9579}
