/* Starts the job in a program that is linked with LibTorch, and so loads caulk second. */

/* Naming torch's allocator variable makes the linker copy it into the program, as in most that use it. */
extern void* volatile current_allocator __asm__("_ZN3c104cuda20CUDACachingAllocator9allocatorE");

int run_job(const char* caulk);

int main(int count, char** words) { return current_allocator ? run_job(words[1]) : 1; }
