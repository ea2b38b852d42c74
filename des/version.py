"""The version of dude-des. The build backend reads it from this file."""

VERSION = "0.2.0"
