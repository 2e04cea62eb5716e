"""The networks, their pretraining on synthetic fingers, and FedPSFV."""
