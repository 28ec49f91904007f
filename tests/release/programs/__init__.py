"""Scripts that the tests run under either version of nndriver. They import no test code of ours."""
