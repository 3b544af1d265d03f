"""Writes forecasts.json, for tests/inference. Run it in this folder, with statsmodels and hmmlearn."""

import json

import numpy as np
import pandas as pd
from hmmlearn.hmm import PoissonHMM
from scipy.stats import poisson
from statsmodels.tsa.api import AutoReg, UnobservedComponents

flow = pd.read_csv("../../examples/nile/data.csv")["flow"].to_numpy(float)
level = UnobservedComponents(flow, "llevel")
level.ssm.initialize_known(np.array([1000.0]), np.array([[1e6]]))
kalman = level.smooth([120.0**2, 40.0**2])
ahead = kalman.get_forecast(5)

lagged = AutoReg(flow, 2).fit()
lagged_ahead = lagged.get_prediction(len(flow), len(flow) + 4)

counts = pd.read_csv("../../examples/earthquakes/data.csv")[["count"]].to_numpy()
chain = PoissonHMM(3)
chain.startprob_, chain.lambdas_ = np.array([0.6, 0.3, 0.1]), np.array([[13.0], [20.0], [30.0]])
chain.transmat_ = np.array([[0.9, 0.07, 0.03], [0.05, 0.9, 0.05], [0.02, 0.18, 0.8]])
filtered = np.array([chain.predict_proba(counts[: n + 1])[-1] for n in range(len(counts))])
states = np.array([filtered[-1] @ np.linalg.matrix_power(chain.transmat_, n) for n in range(1, 5)])

values = {
    "kalman_mean": ahead.predicted_mean,
    "kalman_interval": ahead.conf_int(),
    "kalman_filtered": kalman.filtered_state[0, ::10],
    "kalman_filtered_variance": kalman.filtered_state_cov[0, 0, ::10],
    "lagged_params": [*lagged.params, lagged.sigma2**0.5],
    "lagged_mean": lagged_ahead.predicted_mean,
    "lagged_sd": lagged_ahead.se_mean,
    "markov_filtered": filtered[::10],
    "markov_states": states,
    "markov_cdf": states @ poisson.cdf(np.arange(45), chain.lambdas_),
}
lines = [f'  "{name}": {json.dumps(np.round(value, 9).tolist())}' for name, value in values.items()]
with open("forecasts.json", "w") as file:
    file.write("{\n" + ",\n".join(lines) + "\n}\n")
