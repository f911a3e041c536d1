from calcarine import MetricSpec, hookimpl


@hookimpl
def calcarine_metrics() -> list[MetricSpec]:
    return [
        MetricSpec("pls", f"{__name__}.pls:PLS", "Partial least squares with 25 components, over 10 folds"),
        MetricSpec("ridge", f"{__name__}.ridge:Ridge", "Ridge regression, each unit's penalty chosen in training"),
        MetricSpec("ols", f"{__name__}.ridge:OLS", "Least squares, of minimum norm where features outnumber stimuli"),
        MetricSpec(
            "rsa",
            f"{__name__}.rsa:RSA",
            "Spearman's correlation between correlation-distance RDMs",
            citation="Kriegeskorte et al. 2008, Neuron 60:1126",
        ),
        MetricSpec("cka", f"{__name__}.cka:CKA", "Linear centred kernel alignment, unbiased"),
        MetricSpec(
            "pls-brainscore",
            f"{__name__}.brainscore:BrainScorePLS",
            "PLS with Brain-Score's splits, stopping rule and ceiling",
            citation="Schrimpf et al. 2018; Schrimpf et al. 2020",
        ),
    ]
