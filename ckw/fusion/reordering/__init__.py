"""Rewrites of steps that make loops fast. Each changes the order of the work only on proof that the results stay."""
