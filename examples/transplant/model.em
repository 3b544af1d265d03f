# After a heart transplant the arteries narrow, and may recover. Check-ups are a year or more apart, and show only
# where the disease has got to; a death is dated exactly.
dim State = ["well", "mild", "severe", "dead"]
dim Visit, Patient
input patient[Visit] : Patient
input years[Visit]   : positive
param rate[State, State] : generator
fix rate["well", "severe"] = 0
fix rate["severe", "well"] = 0
let in_five_years = expm(5 * rate)["well"]

for t in Visit by patient:
    observed state[t] ~ Jump(rate, state[t-1], years[t] - years[t-1], "dead") initially given
