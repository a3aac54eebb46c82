#include <tinyfw.h>

#include "offset.h"

int answer(void) { return TINYFW_ANSWER + OFFSET; }
