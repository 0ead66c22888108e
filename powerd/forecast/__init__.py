"""Demand forecasts with calibrated bands."""
