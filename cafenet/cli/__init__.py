"""The command line. Only it, never an import, changes process-wide settings."""
