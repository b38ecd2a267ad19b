"""Decides the precision of each op and the parameters of each port. Changes nothing."""
