#!/bin/sh
sort fruit.txt >sorted.txt
