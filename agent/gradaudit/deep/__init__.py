"""What runs on a few steps, to find faults that have no symptom. It only reads."""
