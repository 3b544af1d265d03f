"""What every fitter shares. These modules are copied into each generated fitter."""
