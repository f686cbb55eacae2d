"""The rules, one file for each family of operators. The loader imports them all."""
