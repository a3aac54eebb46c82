"""Readers return facts about files. They judge nothing, and run nothing."""
