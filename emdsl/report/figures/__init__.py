"""What the plots of a fit are made of."""
