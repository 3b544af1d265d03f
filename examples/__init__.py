"""The gallery: each folder holds `model.em`, `data.csv` and `example.json`."""
