"""Ray underneath the service: starting or joining it, and finding room on it."""
