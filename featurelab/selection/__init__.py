"""Forward selection of features. Its inputs are candidate values, gradients and Hessians."""
