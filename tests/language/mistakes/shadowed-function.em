param exp : real
let e = exp(1)
