"""Ejects the engines that pass health checks and still fail requests, and tries them again."""
