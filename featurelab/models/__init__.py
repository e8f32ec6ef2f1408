"""Click models: five networks on one trainer, LightGBM and logistic regression."""
