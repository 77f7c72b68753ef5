"""Back end choice, optimization profiles, the build process and the plugin library."""
