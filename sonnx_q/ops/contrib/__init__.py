"""Operators of domains other than the standard one."""
