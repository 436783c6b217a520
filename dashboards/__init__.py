"""Generates the dashboards and alert rules. After a change, run `make dashboards`."""
