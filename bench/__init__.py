"""Benchmarks of fastrater against its peers: `python -m bench --help`.

Peers import this package from their virtual environments, so this module imports nothing.
"""
