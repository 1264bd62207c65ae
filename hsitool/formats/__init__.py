"""A reader for each foreign format, behind `sources.Source`."""
