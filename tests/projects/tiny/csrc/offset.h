#ifndef OFFSET
#define OFFSET 0
#endif
