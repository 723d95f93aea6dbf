"""Sends recorded requests, and holds the rules about replies that the plugin shares with `repro.sh`."""
