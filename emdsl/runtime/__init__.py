"""What every fitter shares. A standalone fitter embeds the modules that it imports."""
