"""Plain tensor code that the rules and the gradient functions share."""
