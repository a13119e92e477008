"""One device's arithmetic. Each fused kernel stands beside its plain form."""
