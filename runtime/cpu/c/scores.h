/* The score of a key that a query does not see, and the log-sum-exp of a query that sees none. */
#define HIDDEN ((REAL)-__builtin_inf())
#define LOWEST ((REAL)(sizeof(REAL) == 4 ? -__FLT_MAX__ : -__DBL_MAX__))
