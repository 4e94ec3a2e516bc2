"""The checks that verify is made of."""
