"""First contact: `init` writes a project's first files, and `doctor` checks a host."""
