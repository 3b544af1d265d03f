const c = 1
const a = 2 * c
