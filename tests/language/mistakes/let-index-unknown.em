param mu : real
let e[j] = mu * j
