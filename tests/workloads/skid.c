/* A call graph for generated samples. It is never run. */
void helper(void) {}
void sibling(void) { helper(); }
void sampled(void) { helper(); }
void (*function_pointer)(void) = sampled;
void indirect_caller(void) { function_pointer(); }
void caller(void) { sampled(); sibling(); }
int main(void) { caller(); indirect_caller(); }
