"""The search works on *tiles*: (panels, rows, 16), the distances from every row to 16 candidates a panel."""
