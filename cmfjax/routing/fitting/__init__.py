"""Fitting a router. The modules one level up only decide with one."""
