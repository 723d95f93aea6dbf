"""What the plugin knows of vLLM's internals. `repro.sh` runs this too, so it needs only Python."""
