"""Lookup records: tables that answer a request from stored text, without the network."""
