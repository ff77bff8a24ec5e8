# RemoteZero: 0% of padding around a crop, where the paper has 15%.
zero_padding: 0.0
