"""The world read into values: model configs, devices, clusters and saved files."""
