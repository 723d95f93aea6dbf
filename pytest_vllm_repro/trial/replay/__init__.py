"""What `repro.sh` runs, from a copy in the evidence: the plugin's own watches and judge, with no pytest."""
