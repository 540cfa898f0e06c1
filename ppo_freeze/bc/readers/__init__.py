"""A reader for each format. Each gives named columns, and `demos` decides what they mean."""
