"""Conversions to and from other graph libraries. Each module imports its library."""
