"""Tiles that do not fit in registers. They are traced as formulas, and become private arrays and loops."""
